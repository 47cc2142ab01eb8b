// Prints the JSON Schemas that zod writes for everyday types.
import { z } from "zod";

const tree = z.object({
  value: z.int(),
  get left() {
    return tree.optional();
  },
});
const cat = z.object({ kind: z.literal("cat"), lives: z.int().default(9) });
const dog = z.object({ kind: z.literal("dog"), name: z.string() });
const types = {
  text: z.string().describe("Some text."),
  "short text": z.string().min(2).max(5),
  code: z.string().regex(/^[A-Z]{2}\/\d{3}$/),
  password: z.string().regex(/^(?=.*\d).{8,}$/),
  lowercase: z.string().lowercase(),
  "starts and ends": z.string().startsWith("a").endsWith("."),
  email: z.email(),
  url: z.url(),
  uuid: z.uuid(),
  nanoid: z.nanoid(),
  ulid: z.ulid(),
  emoji: z.emoji(),
  base64: z.base64(),
  phone: z.e164(),
  address: z.ipv4(),
  network: z.cidrv4(),
  host: z.hostname(),
  date: z.iso.date(),
  time: z.iso.time(),
  moment: z.iso.datetime(),
  duration: z.iso.duration(),
  template: z.templateLiteral([z.int(), "px"]),
  integer: z.int(),
  percentage: z.int().min(0).max(100).multipleOf(5),
  float: z.number(),
  "positive float": z.number().positive(),
  flag: z.boolean(),
  nothing: z.null(),
  anything: z.any(),
  json: z.json(),
  enum: z.enum(["red", "blue"]),
  literal: z.literal(["a", 3]),
  nullable: z.string().nullable(),
  union: z.union([z.int(), z.array(z.string())]),
  list: z.array(z.int()).min(1).max(3),
  tuple: z.tuple([z.int(), z.string()]),
  record: z.record(z.string(), z.int()),
  "record by enum": z.record(z.enum(["red", "blue"]), z.int()),
  object: z.object({ pets: z.array(dog).max(2), nickname: z.string().optional() }).readonly(),
  "loose object": z.looseObject({ id: z.int() }),
  "tagged union": z.discriminatedUnion("kind", [cat, dog]),
  intersection: z.intersection(z.looseObject({ a: z.int() }), z.looseObject({ b: z.boolean() })),
  recursive: tree,
};
console.log(JSON.stringify(Object.fromEntries(Object.entries(types).map(([name, type]) => [name, z.toJSONSchema(type)]))));
