// Each coding agent, set up as docs/clients.md says, reads a file with a tool and answers.
// agents.sh installs them and runs this. Usage: node agents.mjs [MODEL]
import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { mkdirSync, writeFileSync } from "node:fs";
import { networkInterfaces } from "node:os";
import { dirname, join } from "node:path";
import { test } from "node:test";
import { promisify } from "node:util";

import { calls, scratch, withServer } from "./scripted.mjs";

const name = "deepseek-v4-flash";
const question = "What does note.txt say?";
const secret = "the secret word is plum";

/**
 * @typedef {object} Agent
 * @property {(file: string) => [string, Record<string, unknown>]} call how the model reads a file
 * @property {string[]} args
 * @property {(url: string) => Record<string, string>} [env]
 * @property {(url: string) => [string, string]} [config] a path in the home folder, and its text
 * @property {number} [sideRequests] that come before the answer, such as for a title
 */

/** @type {Record<string, Agent>} */
const agents = {
  claude: {
    call: (file) => ["Read", { file_path: file }],
    args: ["-p", question, "--permission-mode", "acceptEdits"],
    env: (url) => ({
      ANTHROPIC_BASE_URL: url,
      ANTHROPIC_AUTH_TOKEN: "dummy",
      ANTHROPIC_MODEL: name,
      CLAUDE_CODE_MAX_CONTEXT_TOKENS: "100000",
      ENABLE_TOOL_SEARCH: "false",
    }),
  },
  codex: {
    call: (file) => ["exec_command", { cmd: `cat ${file}` }],
    args: ["exec", "--skip-git-repo-check", question],
    env: () => ({ RORQUAL_KEY: "dummy" }),
    config: (url) => [
      ".codex/config.toml",
      `model = "${name}"
model_provider = "rorqual"
model_context_window = 100000
[model_providers.rorqual]
name = "rorqual"
base_url = "${url}/v1"
wire_api = "responses"
env_key = "RORQUAL_KEY"
`,
    ],
  },
  opencode: {
    call: (file) => ["read", { filePath: file }],
    args: ["run", question],
    sideRequests: 1,
    config: (url) => [
      ".config/opencode/opencode.json",
      JSON.stringify({
        model: `rorqual/${name}`,
        provider: {
          rorqual: {
            npm: "@ai-sdk/openai-compatible",
            options: { baseURL: `${url}/v1`, apiKey: "dummy" },
            models: { [name]: { limit: { context: 100000, output: 32000 } } },
          },
        },
      }),
    ],
  },
  pi: {
    call: (file) => ["read", { path: file }],
    args: ["--provider", "rorqual", "--model", name, "-p", question],
    config: (url) => [
      ".pi/agent/models.json",
      JSON.stringify({
        providers: {
          rorqual: {
            baseUrl: `${url}/v1`,
            api: "openai-completions",
            apiKey: "dummy",
            compat: { thinkingFormat: "deepseek" },
            models: [{ id: name, reasoning: true, contextWindow: 100000, maxTokens: 32000 }],
          },
        },
      }),
    ],
  },
};

/**
 * @param {string} path
 * @param {string} text
 */
function write(path, text) {
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, text);
}

const addresses = Object.values(networkInterfaces()).flat();
assert.ok(addresses.every((a) => a.internal), "run this through agents.sh, which cuts off the network");

for (const [program, agent] of Object.entries(agents)) {
  test(program, () => {
    const home = join(scratch, program);
    const file = join(home, "project", "note.txt");
    write(file, `${secret}\n`);
    const call = `I should read it.</think>Let me look.${calls(agent.call(file))}`;
    const replies = [...Array(1 + (agent.sideRequests ?? 0)).fill(call), "Done.</think>It names a fruit."];

    return withServer(replies, { model: process.argv[2], options: ["--trace"] }, async (url, log) => {
      if (agent.config) write(join(home, agent.config(url)[0]), agent.config(url)[1]);
      const running = promisify(execFile)(program, agent.args, {
        cwd: dirname(file),
        env: { PATH: process.env.PATH, HOME: home, ...agent.env?.(url) },
        timeout: 1200000,
      });
      running.child.stdin.end();
      assert.match((await running).stdout, /It names a fruit\./);
      assert.match(log(), new RegExp(`<tool_result>[^｜]*${secret}`));

      const lines = log().match(/^\S+ 200 .* cached .*/gm);
      console.log(lines.join("\n"));
      const count = (line, label) => Number(new RegExp(`${label} (\\d+)`).exec(line)[1]);
      const called = lines.findLast((line) => line.endsWith("tool calls"));
      const answered = lines.findLast((line) => line.endsWith("end of turn"));
      assert.ok(count(answered, "cached") >= count(called, "prompt") + count(called, "reply") - 1);
    });
  });
}
