-- Times are milliseconds since 1970. A `spec` is JSON that the crate which owns the row defines.

CREATE TABLE users (
    id         TEXT PRIMARY KEY,
    name       TEXT NOT NULL UNIQUE,
    operator   BIGINT NOT NULL,
    created_at BIGINT NOT NULL
);

CREATE TABLE keys (
    hash       TEXT PRIMARY KEY,
    owner      TEXT NOT NULL REFERENCES users (id),
    created_at BIGINT NOT NULL
);

-- What the server itself must keep sealed, such as its CA's key.
CREATE TABLE sealed_values (
    owner  TEXT NOT NULL REFERENCES users (id),
    name   TEXT NOT NULL,
    sealed BLOB NOT NULL,
    PRIMARY KEY (owner, name)
);

CREATE TABLE secrets (
    id          TEXT PRIMARY KEY,
    owner       TEXT NOT NULL REFERENCES users (id),
    name        TEXT NOT NULL,
    spec        TEXT NOT NULL,
    placeholder TEXT NOT NULL,
    sealed      BLOB NOT NULL,
    version     BIGINT NOT NULL,
    created_at  BIGINT NOT NULL,
    updated_at  BIGINT NOT NULL,
    UNIQUE (owner, name)
);

CREATE TABLE templates (
    owner      TEXT NOT NULL REFERENCES users (id),
    name       TEXT NOT NULL,
    spec       TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    PRIMARY KEY (owner, name)
);

CREATE TABLE harnesses (
    owner      TEXT NOT NULL REFERENCES users (id),
    name       TEXT NOT NULL,
    spec       TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    PRIMARY KEY (owner, name)
);

CREATE TABLE agents (
    owner      TEXT NOT NULL REFERENCES users (id),
    name       TEXT NOT NULL,
    spec       TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    PRIMARY KEY (owner, name)
);

CREATE TABLE sandboxes (
    id         TEXT PRIMARY KEY,
    owner      TEXT NOT NULL REFERENCES users (id),
    name       TEXT,
    spec       TEXT NOT NULL,
    phase      TEXT NOT NULL,
    failure    TEXT,
    created_at BIGINT NOT NULL,
    UNIQUE (owner, name)
);

CREATE TABLE chats (
    id         TEXT PRIMARY KEY,
    owner      TEXT NOT NULL REFERENCES users (id),
    agent      TEXT NOT NULL,
    sandbox    TEXT NOT NULL,
    spec       TEXT NOT NULL,
    -- How far the harness's output has been turned into events. It changes in the same transaction as they do.
    cursor     TEXT NOT NULL,
    last_seq   BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL
);
CREATE INDEX chats_by_owner ON chats (owner, updated_at);

CREATE TABLE events (
    chat  TEXT NOT NULL REFERENCES chats (id) ON DELETE CASCADE,
    seq   BIGINT NOT NULL,
    owner TEXT NOT NULL REFERENCES users (id),
    time  BIGINT NOT NULL,
    body  TEXT NOT NULL,
    PRIMARY KEY (chat, seq)
);

-- The queue of turns. The text is in the event with the same number.
CREATE TABLE messages (
    chat            TEXT NOT NULL REFERENCES chats (id) ON DELETE CASCADE,
    seq             BIGINT NOT NULL,
    owner           TEXT NOT NULL REFERENCES users (id),
    idempotency_key TEXT,
    cancelled       BIGINT NOT NULL DEFAULT 0,
    done            BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (chat, seq),
    UNIQUE (chat, idempotency_key)
);
CREATE INDEX messages_waiting ON messages (chat, seq) WHERE done = 0;

CREATE TABLE approvals (
    id          TEXT PRIMARY KEY,
    owner       TEXT NOT NULL REFERENCES users (id),
    -- Whatever the question belongs to: a chat's id, say.
    subject     TEXT NOT NULL,
    spec        TEXT NOT NULL,
    outcome     TEXT,
    created_at  BIGINT NOT NULL,
    resolved_at BIGINT
);
CREATE INDEX approvals_by_subject ON approvals (subject);
