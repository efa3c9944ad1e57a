// Raw JSON-RPC with no library: node rename.mjs FILE SOURCE DESTINATION
import { spawn } from "node:child_process";
import { resolve } from "node:path";

const daemon = spawn(process.env.GRAFTD ?? "graftd", ["daemon", "stdio"], {
  stdio: ["pipe", "pipe", "inherit"],
});
const waiting = new Map();
let lastId = 0;
let received = Buffer.alloc(0);

function call(method, params) {
  const body = JSON.stringify({ jsonrpc: "2.0", id: ++lastId, method, params });
  daemon.stdin.write(`Content-Length: ${Buffer.byteLength(body)}\r\n\r\n${body}`);
  return new Promise((accept, reject) => waiting.set(lastId, { accept, reject }));
}

daemon.stdout.on("data", (chunk) => {
  received = Buffer.concat([received, chunk]);
  for (let gap; (gap = received.indexOf("\r\n\r\n")) >= 0; ) {
    const end = gap + 4 + Number(/Content-Length: (\d+)/.exec(received.subarray(0, gap))[1]);
    if (received.length < end) return;
    const message = JSON.parse(received.subarray(gap + 4, end));
    received = received.subarray(end);
    if (message.method === "graftd/didChange") console.log("changed:", message.params.command);
    else if (message.error) waiting.get(message.id).reject(new Error(message.error.message));
    else waiting.get(message.id)?.accept(message.result);
  }
});

const [file, source, destination] = process.argv.slice(2);
try {
  await call("initialize", { clientInfo: { name: "rename.mjs" } });
  const { session, revision } = await call("graftd/open", { file: resolve(file) });
  await call("graftd/mv", { session, sources: [source], destination, ifRevision: revision });
  const { entries } = await call("graftd/ls", { session, path: "/" });
  for (const entry of entries) console.log(entry.path, entry.dtype ?? entry.kind, JSON.stringify(entry.shape) ?? "");
} finally {
  daemon.stdin.end();
}
