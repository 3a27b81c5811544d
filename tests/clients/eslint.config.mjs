import js from "@eslint/js";

const globals = Object.fromEntries(["console", "fetch", "process", "URL"].map((n) => [n, "readonly"]));

export default [js.configs.recommended, { languageOptions: { globals } }];
