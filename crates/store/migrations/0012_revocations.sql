-- When the permissions for a namespace of tools last ended, because its connection was removed or replaced.
CREATE TABLE revocations (
    owner      TEXT NOT NULL REFERENCES users (id) ON DELETE CASCADE,
    namespace  TEXT NOT NULL,
    revoked_at BIGINT NOT NULL,
    PRIMARY KEY (owner, namespace)
);

-- A call that waits for an approval is bound to the connection that has its name now.
UPDATE calls
SET spec = json_set(spec, '$.connection', (
    SELECT json_extract(connections.spec, '$.id') || '/0'
    FROM connections
    WHERE connections.owner = calls.owner
      AND instr(json_extract(calls.spec, '$.path'), connections.name || '.') = 1
))
WHERE status = 'asking';

-- "Always allow" stores a rule such as `main:crm.send`. Those whose connection is already gone are removed here.
CREATE TEMP VIEW namespaces AS
SELECT owner, name FROM connections
UNION ALL
SELECT users.id, built_in.value
FROM users, json_each('[
    "account", "agent_message", "async", "browser_guidance", "cloud_browser", "cloud_browser_scheduler", "desktop",
    "memory", "notify", "observations", "schedule", "speak", "vault", "web"
]') AS built_in;

UPDATE agents
SET spec = json_set(spec, '$.tools', json((
    SELECT json_group_object(rule.key, rule.value)
    FROM json_each(agents.spec, '$.tools') AS rule
    WHERE rule.value != 'allow'
       OR NOT (rule.key GLOB 'main:*.*' OR rule.key GLOB 'task:*.*')
       OR EXISTS (SELECT 1 FROM namespaces WHERE owner = agents.owner AND instr(rule.key, ':' || name || '.') = 5)
)))
WHERE json_type(spec, '$.tools') = 'object';

UPDATE chats
SET spec = json_set(spec, '$.agent.tools', json((
    SELECT json_group_object(rule.key, rule.value)
    FROM json_each(chats.spec, '$.agent.tools') AS rule
    WHERE rule.value != 'allow'
       OR NOT (rule.key GLOB 'main:*.*' OR rule.key GLOB 'task:*.*')
       OR EXISTS (SELECT 1 FROM namespaces WHERE owner = chats.owner AND instr(rule.key, ':' || name || '.') = 5)
)))
WHERE json_type(spec, '$.agent.tools') = 'object';

DROP VIEW namespaces;
