// Takes docs/page.png with the demo model. Run .ci/page first, for what it installs and builds.
import { fileURLToPath } from "node:url";
import { withServer } from "../clients/scripted.mjs";
import { ask, launch } from "./browser.mjs";

const fromRoot = (path) => fileURLToPath(new URL(`../../${path}`, import.meta.url));
const questions = ["Hello! Who are you?", "What is 12 plus 30?"];

const browser = await launch();
await withServer([], { model: fromRoot("models/demo.gguf"), options: ["--temp", "0"] }, async (url) => {
  const page = await browser.newPage({ viewport: { width: 900, height: 620 }, deviceScaleFactor: 1.5 });
  await page.goto(url);
  for (const question of questions) await ask(page, question);
  await page.screenshot({ path: fromRoot("docs/page.png") });
});
await browser.close();
