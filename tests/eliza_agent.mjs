// Starts a stock ElizaOS agent, hands it messages, and writes what it did. See tests/eliza.py.
import { readFileSync, writeFileSync } from "node:fs";
import { randomUUID } from "node:crypto";

const job = JSON.parse(readFileSync(process.argv[2], "utf8"));
const load = (name) => import(Bun.resolveSync(name, job.packages));
const core = await load("@elizaos/core");
const { openaiPlugin } = await load("@elizaos/plugin-openai");
const character = { bio: ["Helps out in a chat room."], ...job.character };
const agentId = core.stringToUuid(character.name);

async function stable() {
  const sql = await load("@elizaos/plugin-sql");
  const { bootstrapPlugin } = await load("@elizaos/plugin-bootstrap");
  const adapter = sql.createDatabaseAdapter({ dataDir: "memory://" }, agentId);
  await adapter.init();
  const migrations = new sql.DatabaseMigrationService();
  await migrations.initializeWithDatabase(adapter.getDatabase());
  migrations.discoverAndRegisterPluginSchemas([sql.plugin]);
  await migrations.runAllPluginMigrations();
  return { adapter, plugins: [bootstrapPlugin, openaiPlugin] };
}

async function next() {
  const adapter = new core.InMemoryDatabaseAdapter();
  if (job.database_url) {
    const { drizzle } = await load("drizzle-orm/node-postgres");
    adapter.db = drizzle(job.database_url);
    // With a database, every prompt reads this table, which plugin-sql would have made.
    await adapter.db.execute(`CREATE TABLE IF NOT EXISTS entity_identities
      (agent_id uuid, entity_id uuid, platform text, handle text)`);
  }
  return { adapter, plugins: [openaiPlugin] };
}

const parts = await { stable, next }[job.version]();
const runtime = new core.AgentRuntime({ agentId, character, ...parts });
await runtime.initialize();
const logs = job.database_url && (await runtime.getServiceLoadPromise("trajectories"));

const results = [];
for (const { room, speaker, text } of job.messages) {
  const [roomId, entityId, worldId] = [room, speaker, "world"].map(core.stringToUuid);
  const where = { source: "test", channelId: room, type: core.ChannelType.GROUP };
  await runtime.ensureConnection({
    entityId, roomId, worldId, userName: speaker, name: speaker, ...where,
  });
  const content = { text, source: where.source, channelType: where.type };
  const message = { id: randomUUID(), entityId, agentId, roomId, content, createdAt: Date.now() };
  const said = [];
  const result = await runtime.messageService.handleMessage(runtime, message, async (reply) => {
    if (reply.text) said.push(reply.text);
    return [];
  });
  results.push({ responded: result.didRespond, said });
}
if (logs) await Promise.all(logs.writeQueues.values());
await runtime.stop();
writeFileSync(job.results, JSON.stringify(results));
process.exit(0);
