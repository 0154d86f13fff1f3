-- A credential is a key or a paired device. Whatever one obtains names it as `issuer`, and is deleted with it.
-- An `issuer` is the id of a key or of a device, so it cannot be a foreign key.

ALTER TABLE keys ADD COLUMN id TEXT NOT NULL DEFAULT '';
UPDATE keys SET id = 'k' || substr(hash, 1, 20);
CREATE UNIQUE INDEX keys_by_id ON keys (id);

-- A device that is older than its user's key was paired under a key that has since been revoked.
DELETE FROM devices WHERE NOT EXISTS (
    SELECT 1 FROM keys WHERE keys.owner = devices.owner AND keys.created_at <= devices.created_at
);
ALTER TABLE devices ADD COLUMN issuer TEXT NOT NULL DEFAULT '';
UPDATE devices SET issuer = (SELECT MIN(id) FROM keys WHERE keys.owner = devices.owner);
CREATE INDEX devices_by_issuer ON devices (issuer);

CREATE TABLE preview_links (
    id         TEXT PRIMARY KEY,
    owner      TEXT NOT NULL REFERENCES users (id),
    issuer     TEXT NOT NULL,
    sandbox    TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    port       INTEGER NOT NULL,
    created_at BIGINT NOT NULL,
    expires_at BIGINT NOT NULL
);

CREATE INDEX preview_links_by_sandbox ON preview_links (sandbox);

-- The credential that was shown each webhook's secret.
CREATE TABLE webhook_issuers (
    webhook TEXT PRIMARY KEY REFERENCES triggers (id) ON DELETE CASCADE,
    owner   TEXT NOT NULL REFERENCES users (id),
    issuer  TEXT NOT NULL
);

INSERT INTO webhook_issuers
SELECT triggers.id, triggers.owner, MIN(keys.id) FROM triggers JOIN keys ON keys.owner = triggers.owner
WHERE triggers.kind = 'webhook' GROUP BY triggers.id, triggers.owner;
