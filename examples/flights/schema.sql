CREATE TABLE flights (
    time_hour DateTime('UTC'),
    minute UInt8,
    departure DateTime('UTC') DEFAULT time_hour + minute * 60,
    carrier LowCardinality(String),
    flight UInt16,
    origin LowCardinality(String),
    dest LowCardinality(String),
    dep_delay Nullable(Int16),
    observed Nullable(DateTime('UTC')),
    temp Nullable(Float64),
    wind_speed Nullable(Float64),
    visib Nullable(Float64)
) ENGINE = MergeTree PARTITION BY toYYYYMM(departure) ORDER BY (origin, departure);

CREATE TABLE weather (
    origin LowCardinality(String),
    time_hour DateTime('UTC'),
    temp Nullable(Float64),
    wind_speed Nullable(Float64),
    visib Nullable(Float64)
) ENGINE = MergeTree ORDER BY (origin, time_hour);
