-- Totals are kept for each step of an attempt too. The empty step stands for the whole.
CREATE TABLE step_totals (
    rollout TEXT NOT NULL,
    driver TEXT NOT NULL,
    stream TEXT NOT NULL,
    result TEXT NOT NULL,
    bucket BIGINT NOT NULL,
    count BIGINT NOT NULL,
    milliseconds BIGINT NOT NULL,
    step TEXT NOT NULL,
    PRIMARY KEY (rollout, driver, stream, result, bucket, step)
);
INSERT INTO step_totals SELECT rollout, driver, stream, result, bucket, count, milliseconds, '' FROM totals;
DROP TABLE totals;
ALTER TABLE step_totals RENAME TO totals;
