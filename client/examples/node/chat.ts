// Creates a session, streams a reply and clears the session: npm install && npm run build && npm start
import { randomUUID } from "node:crypto";
import { fileURLToPath } from "node:url";
import * as grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";
import type { ProtoGrpcType } from "./generated/session_service.js";
import type { ClearSessionResponse__Output } from "./generated/warmturn/v1/ClearSessionResponse.js";
import type { GenerateResponse__Output } from "./generated/warmturn/v1/GenerateResponse.js";

const definition = loadSync("warmturn/v1/session_service.proto", {
  includeDirs: [fileURLToPath(new URL("../../../../proto", import.meta.url))],
  longs: String,
  enums: String,
  defaults: true,
  oneofs: true,
});
const { SessionService } = (grpc.loadPackageDefinition(definition) as unknown as ProtoGrpcType).warmturn.v1;
const client = new SessionService(process.env.WARMTURN_ADDRESS ?? "127.0.0.1:50051", grpc.credentials.createInsecure());

function unary<Response>(call: (done: grpc.requestCallback<Response>) => void): Promise<Response> {
  return new Promise((resolve, reject) => call((error, response) => (error ? reject(error) : resolve(response!))));
}

// With an id of our own, the very first call reaches the replica that will keep the session's cache.
const sessionId = randomUUID();
const metadata = new grpc.Metadata();
metadata.set("x-routing-key", sessionId);
if (process.env.WARMTURN_API_KEY) metadata.set("authorization", `Bearer ${process.env.WARMTURN_API_KEY}`);

await unary((done) => client.createSession({ sessionId, systemPrompt: "Be brief.", ttl: { seconds: 3600 } }, metadata, done));

// If the stream breaks, discard its text and send the same request again: the turn happens once.
const request = { sessionId, prompt: "What is the capital of France?", requestId: randomUUID(), settings: { maxTokens: 40 } };
const events: AsyncIterable<GenerateResponse__Output> = client.generate(request, metadata);
for await (const { token, finish } of events) {
  if (token) process.stdout.write(token.text);
  if (finish) console.log(`\n${finish.reason}, with ${finish.usage?.cachedTokenCount} tokens cached`);
}

const cleared = await unary<ClearSessionResponse__Output>((done) => client.clearSession({ sessionId }, metadata, done));
console.log(`${cleared.session?.messageCount} messages after the clear`);
client.close();
