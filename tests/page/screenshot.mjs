// Takes docs/page.png with the demo model. Run .ci/page first, for what it installs and builds.
import { fileURLToPath } from "node:url";
import { withServer } from "../clients/scripted.mjs";
import { ask, launch } from "./browser.mjs";

const fromRoot = (path) => fileURLToPath(new URL(`../../${path}`, import.meta.url));
const questions = ["What can you do?", "How do I get a real model?"];

const browser = await launch();
await withServer([], { model: fromRoot("models/demo.gguf"), options: ["--temp", "0", "--threads", "1"] }, async (url) => {
  const page = await browser.newPage({ viewport: { width: 900, height: 720 }, deviceScaleFactor: 1.5 });
  await page.goto(url);
  for (const question of questions) await ask(page, question);
  await page.locator("summary").first().click();
  await page.mouse.move(0, 0);
  await page.screenshot({ path: fromRoot("docs/page.png") });
});
await browser.close();
