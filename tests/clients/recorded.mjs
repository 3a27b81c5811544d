// Sends recorded requests. Usage: node recorded.mjs FOLDER [MODEL]
// Each file there holds {requests: [{method, path, headers, body}]}.
import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";

import { withServer } from "./scripted.mjs";

const [folder, model] = process.argv.slice(2);
const endings = {
  "/v1/chat/completions": /"finish_reason":"stop"/,
  "/v1/messages": /"stop_reason":"end_turn"/,
  "/v1/messages/count_tokens": /^{"input_tokens":[1-9]/,
  "/v1/responses": /"object":"response"[^{]*"status":"completed"/,
};

await withServer(['Hm.</think>{"title": "Plums"}'], { model }, async (url, log) => {
  let count = 0;
  for (const name of readdirSync(folder).filter((file) => file.endsWith(".json"))) {
    const { requests } = JSON.parse(readFileSync(join(folder, name), "utf8"));
    for (const { method, path, headers, body } of requests) {
      const response = await fetch(url + path, { method, headers, body: JSON.stringify(body) });
      const text = await response.text();
      assert.equal(response.status, 200, `${name}: ${text}`);
      assert.match(text, endings[path.split("?")[0]], `${name}: ${text}`);
      count++;
    }
  }
  assert.ok(count > 0, `${folder} has no requests`);
  console.log(`${log()}${count} recorded requests were served`);
});
