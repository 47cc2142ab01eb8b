// Calls every route with the openai SDK. Its types exist only at compile time, so this prints each result as a
// TypeScript literal that must have the SDK's type.
import assert from "node:assert/strict";
import OpenAI from "openai";

const api = new OpenAI({ maxRetries: 0 });
const scripts = JSON.parse(process.argv[2]);
const model = "m";
const messages = [{ role: "user", content: "Hi" }];
const f = { name: "f", parameters: { type: "object" }, strict: false };
// The SDK's types lack these. Other servers add the first too, and Open Responses requires the rest and a null `usage`.
const EXTRA = ["reasoning_content", "store", "presence_penalty", "frequency_penalty", "max_tool_calls"];

console.log('import type OpenAI from "openai";');
console.log("const is = <Type,>() => <const Value extends Type>(value: Value) => value;");

function typed(type, value) {
  // The SDK adds `output_text` to a response itself, but not to one inside an event.
  const whole = value.response ? { ...value, response: { output_text: "", ...value.response } } : value;
  const known = (key, item) => (EXTRA.includes(key) || (key === "usage" && !item) ? undefined : item);
  console.log(`is<OpenAI.${type}>()(${JSON.stringify(whole, known)});`);
  return value;
}

async function allTyped(type, values) {
  const all = [];
  for await (const value of await values) all.push(typed(type, value));
  assert.ok(all.length);
  return all;
}

const events = (stream) => allTyped("Responses.ResponseStreamEvent", stream);

const [{ id: name }] = await allTyped("Model", api.models.list());
typed("CreateEmbeddingResponse", await api.embeddings.create({ model: name, input: "Hi" }));
typed("Completion", await api.completions.create({ model, prompt: "Hi", logprobs: 1 }));
const conversation = typed("Conversations.Conversation", await api.conversations.create());

for (const script of [scripts.thinks, scripts.calls]) {
  const chat = { model, messages, tools: [{ type: "function", function: f }], logprobs: true, ...script };
  const whole = typed("ChatCompletion", await api.chat.completions.create(chat));
  const stream = api.chat.completions.stream({ ...chat, stream_options: { include_usage: true } });
  await allTyped("ChatCompletionChunk", stream);
  assert.equal(await stream.finalContent(), whole.choices[0].message.content);

  const request = { model, input: "Hi", tools: [{ type: "function", ...f }], top_logprobs: 1, ...script };
  const first = typed("Responses.Response", await api.responses.create({ ...request, conversation: conversation.id }));
  const next = api.responses.stream({ ...request, previous_response_id: first.id });
  await events(next);
  assert.equal((await next.finalResponse()).output_text, first.output_text);

  const queued = typed("Responses.Response", await api.responses.create({ ...request, background: true }));
  const all = await events(api.responses.retrieve(queued.id, { stream: true }));
  assert.deepEqual(await events(api.responses.retrieve(queued.id, { stream: true, starting_after: 4 })), all.slice(5));
  typed("Responses.Response", { output_text: "", ...(await api.responses.cancel(queued.id)) });
  await allTyped("Responses.ResponseItem", api.responses.inputItems.list((await next.finalResponse()).id));
  await api.responses.delete(queued.id);
  await assert.rejects(api.responses.retrieve(queued.id), OpenAI.NotFoundError);
}

typed("Conversations.ConversationItemList", await api.conversations.items.create(conversation.id, { items: messages }));
await allTyped("Conversations.ConversationItem", api.conversations.items.list(conversation.id, { limit: 2 }));
typed("Conversations.ConversationDeletedResource", await api.conversations.delete(conversation.id));
