// A help desk in JavaScript: it tracks a customer's order, and then says where the parcel is.
// It needs Node.js 18 or later, and no packages.
//
// ratoon train --agent "node examples/parcel_agent.mjs" --max-tokens 20 --steps 14 --lr 1e-3 \
//     --optimizer muon --eval-size 60 --validate-every 0 --reward-range 0 1

import { text } from "node:stream/consumers";

const CITIES = ["Berlin", "Cairo", "Denver", "Dublin", "Lima", "Madrid", "Oslo", "Tokyo"];
const QUESTIONS = [
  (order, flat) => `Where is order ${order}? I live in flat ${flat}.`,
  (order, flat) => `This is flat ${flat}. Which city has order ${order} reached?`,
  (order, flat) => `Order ${order} has not come to flat ${flat}. Where is it?`,
  (order, flat) => `I am waiting in flat ${flat} for order ${order}. Where is it now?`,
];
const parameters = {
  type: "object",
  properties: { order: { type: "integer", minimum: 0, maximum: 999 } },
  required: ["order"],
  additionalProperties: false,
};
const tools = [{ type: "function", function: { name: "track", parameters } }];

async function ask(request) {
  const response = await fetch(`${process.env.OPENAI_BASE_URL}/chat/completions`, {
    method: "POST",
    headers: {
      Authorization: `Bearer ${process.env.OPENAI_API_KEY}`,
      "Content-Type": "application/json",
    },
    body: JSON.stringify({ model: "any", ...request }),
  });
  if (!response.ok) throw new Error(await response.text());
  return (await response.json()).choices[0].message;
}

// The problem comes on standard input, and its seed decides all that is random.
let { seed } = JSON.parse(await text(process.stdin));
const below = (limit) => (seed = (seed * 48271) % 2147483647) % limit;
const order = 100 + below(900);
const city = CITIES[below(CITIES.length)];
const question = QUESTIONS[below(QUESTIONS.length)](order, 100 + below(900));

const messages = [{ role: "user", content: question }];
const asked = await ask({ messages, tools, tool_choice: "required" });
const [call] = asked.tool_calls;
const tracked = JSON.parse(call.function.arguments).order === order;
const result = tracked ? `At the depot in ${city}.` : "No such order.";
messages.push(asked, { role: "tool", tool_call_id: call.id, content: result });
const { content } = await ask({ messages });
const told = tracked && CITIES.every((name) => content.includes(name) === (name === city));

// The last line is the reward: half for tracking the right order, and half for naming its city.
const parts = { tracked: Number(tracked), told: Number(told) };
console.log(JSON.stringify({ reward: (parts.tracked + parts.told) / 2, parts }));
