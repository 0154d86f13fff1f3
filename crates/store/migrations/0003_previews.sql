-- Ports of sandboxes that are served on a port of the host's own.
CREATE TABLE previews (
    sandbox TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    port    INTEGER NOT NULL,
    owner   TEXT NOT NULL REFERENCES users (id),
    listen  INTEGER NOT NULL,
    PRIMARY KEY (sandbox, port)
);
