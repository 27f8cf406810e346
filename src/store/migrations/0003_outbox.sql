-- Notices that some receiver has yet to get. The last row always stays, so that no `seq` is used twice.
CREATE TABLE outbox (
    seq BIGINT PRIMARY KEY,
    body TEXT NOT NULL
);

-- How far each receiver has come.
CREATE TABLE receivers (
    name TEXT PRIMARY KEY,
    seq BIGINT NOT NULL
);

ALTER TABLE events ADD COLUMN kind TEXT;
UPDATE events SET kind = body ->> 'kind';
CREATE INDEX events_by_rollout ON events (rollout, seq);
