// Turns the daemon's OpenRPC document into types. The result is never committed, so it cannot drift.
import { readFileSync, writeFileSync } from "node:fs";

const DOCUMENT = new URL("../../../protocol/graftd_protocol/openrpc.json", import.meta.url);
const TARGET = new URL("../src/protocol/bindings.ts", import.meta.url);
const PRIMITIVES = {
  string: "string",
  integer: "number",
  number: "number",
  boolean: "boolean",
  null: "null",
};

function typeOf(schema) {
  if (schema.$ref) return schema.$ref.split("/").pop();
  if (schema.enum) return schema.enum.map((choice) => JSON.stringify(choice)).join(" | ");
  if (schema.anyOf) return schema.anyOf.map(typeOf).join(" | ");
  if (schema.prefixItems) return `[${schema.prefixItems.map(typeOf).join(", ")}]`;
  if (schema.type === "array") return `(${typeOf(schema.items ?? {})})[]`;
  if (schema.type === "object")
    return `{ [key: string]: ${typeOf(schema.additionalProperties ?? {})} }`;
  if (schema.type === undefined) return "unknown";
  if (schema.type in PRIMITIVES) return PRIMITIVES[schema.type];
  throw new Error(`no TypeScript type for ${JSON.stringify(schema)}`);
}

function record(name, schema) {
  const fields = Object.entries(schema.properties ?? {}).map(([field, type]) => {
    const optional = schema["x-omits-defaults"] && !schema.required.includes(field);
    return `  ${JSON.stringify(field)}${optional ? "?" : ""}: ${typeOf(type)};\n`;
  });
  return `export interface ${name} {\n${fields.join("")}}\n`;
}

function method({ name, params, result }) {
  const fields = params.map(
    (p) => `${JSON.stringify(p.name)}${p.required ? "" : "?"}: ${typeOf(p.schema)}`,
  );
  const key = JSON.stringify(name.replace("graftd/", ""));
  return `  ${key}: { params: { ${fields.join("; ")} }; result: ${typeOf(result.schema)} };\n`;
}

const document = JSON.parse(readFileSync(DOCUMENT, "utf8"));
const parts = [
  "// Generated from openrpc.json by scripts/bindings.mjs.\n",
  ...Object.entries(document.components.schemas).map(([name, schema]) => record(name, schema)),
  `export interface Methods {\n${document.methods.map(method).join("")}}\n`,
  `export type Method = keyof Methods;
export type ParamsOf<M extends Method> = Methods[M]["params"];
export type ResultOf<M extends Method> = Methods[M]["result"];
`,
];
writeFileSync(TARGET, parts.join("\n"));
