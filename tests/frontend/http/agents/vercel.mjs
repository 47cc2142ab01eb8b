// Three turns with a tool on the AI SDK's default provider. Prints what each turn asked, said and reused.
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const departures = { Bergen: "11:47", Oslo: "13:05", Bodo: "16:20" };
const tools = {
  next_ferry: tool({
    description: "Gives the time at which the next ferry leaves a harbour.",
    inputSchema: z.object({ harbour: z.string() }),
    execute: async ({ harbour }) => ({ departs: departures[harbour] }),
  }),
};
const messages = [];
const turns = [];
for (const [index, harbour] of Object.keys(departures).entries()) {
  messages.push({ role: "user", content: `When does the next ferry leave ${harbour}?` });
  const run = index % 2 ? streamText : generateText;
  const result = await run({ model: openai("granite"), tools, messages, temperature: 0, stopWhen: stepCountIs(3) });
  const steps = await result.steps;
  messages.push(...(await result.responseMessages));
  turns.push({
    asked: steps.flatMap((step) => step.toolCalls.map((call) => call.input.harbour)),
    text: await result.text,
    usage: steps.map(({ usage }) => [usage.inputTokens, usage.inputTokenDetails.cacheReadTokens]),
  });
}
console.log(JSON.stringify(turns));
