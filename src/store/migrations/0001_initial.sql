-- Columns are what rows are found by; `body` is the record as JSON.
-- Only types and syntax that SQLite and PostgreSQL share are used.

CREATE TABLE meta (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

CREATE TABLE clusters (
    name TEXT PRIMARY KEY,
    body TEXT NOT NULL
);

CREATE TABLE runs (
    rollout TEXT NOT NULL,
    run BIGINT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (rollout, run)
);

CREATE TABLE upgrades (
    cluster TEXT NOT NULL,
    rollout TEXT NOT NULL,
    target TEXT NOT NULL,
    run BIGINT NOT NULL,
    revision BIGINT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (cluster, rollout, target, run)
);

-- `seq` orders the rows of the three logs, whatever the clock does.
CREATE TABLE attempts (
    id TEXT PRIMARY KEY,
    seq BIGINT NOT NULL UNIQUE,
    cluster TEXT NOT NULL,
    rollout TEXT NOT NULL,
    body TEXT NOT NULL
);

CREATE TABLE versions (
    seq BIGINT PRIMARY KEY,
    cluster TEXT NOT NULL,
    rollout TEXT NOT NULL,
    body TEXT NOT NULL
);

CREATE TABLE events (
    seq BIGINT PRIMARY KEY,
    cluster TEXT,
    rollout TEXT,
    body TEXT NOT NULL
);

CREATE INDEX events_by_cluster ON events (cluster, seq);

-- Counters stand apart from the attempts, so that they do not depend on how much history is kept.
CREATE TABLE totals (
    rollout TEXT NOT NULL,
    driver TEXT NOT NULL,
    stream TEXT NOT NULL,
    result TEXT NOT NULL,
    bucket BIGINT NOT NULL,
    count BIGINT NOT NULL,
    milliseconds BIGINT NOT NULL,
    PRIMARY KEY (rollout, driver, stream, result, bucket)
);
