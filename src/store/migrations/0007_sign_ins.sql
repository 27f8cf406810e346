-- `id` is a hash of the secret that the browser or the CLI holds. `expires` is in milliseconds.
CREATE TABLE sign_ins (
    id TEXT PRIMARY KEY,
    expires BIGINT NOT NULL,
    body TEXT NOT NULL
);

-- The report reads a few kinds of event among many, and those kinds are kept for longer.
CREATE INDEX events_by_kind ON events (kind, seq);
