// A coding agent that knows nothing of evalfleet. It reads its task from standard input, and works where it is started.
const { spawnSync } = require("node:child_process");
const fs = require("node:fs");

const tools = {
  shell: ({ command }) => {
    const ran = spawnSync("sh", ["-c", `exec 2>&1; ${command}`], { encoding: "utf8" });
    return `${ran.stdout}\nexit code ${ran.status}`;
  },
  write_file: ({ path, text }) => {
    fs.writeFileSync(path, text);
    return "written";
  },
};

function describe(name, description, ...names) {
  const properties = Object.fromEntries(names.map((each) => [each, { type: "string" }]));
  return { type: "function", function: { name, description, parameters: { type: "object", properties, required: names } } };
}

async function ask(messages) {
  const reply = await fetch(`${process.env.OPENAI_BASE_URL}/chat/completions`, {
    method: "POST",
    headers: { authorization: `Bearer ${process.env.OPENAI_API_KEY}`, "content-type": "application/json" },
    body: JSON.stringify({
      model: process.env.MODEL,
      messages,
      tools: [describe("shell", "Run a command.", "command"), describe("write_file", "Replace a file.", "path", "text")],
    }),
  });
  if (!reply.ok) throw new Error(await reply.text());
  return (await reply.json()).choices[0].message;
}

async function main() {
  const messages = [
    { role: "system", content: `You repair the repository in ${process.cwd()}.` },
    { role: "user", content: fs.readFileSync(0, "utf8") },
  ];
  for (;;) {
    const message = await ask(messages);
    if (!message.tool_calls?.length) return console.log(message.content);
    messages.push(message);
    for (const call of message.tool_calls) {
      const content = tools[call.function.name](JSON.parse(call.function.arguments));
      messages.push({ role: "tool", tool_call_id: call.id, content });
    }
  }
}

main();
