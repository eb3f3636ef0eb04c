// Sends the request on standard input through the official SDK, and prints the response.
import { readFileSync } from "node:fs";
import { TypeSafeClient } from "@typesafe-ai/sdk";

const client = new TypeSafeClient();
const response = await client.systemOne(JSON.parse(readFileSync(0, "utf8")));
console.log(JSON.stringify({ response, models: await client.models.list() }));
