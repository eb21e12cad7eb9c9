CREATE TABLE orders (
    id UInt64,
    placed DateTime('UTC'),
    currency LowCardinality(String),
    amount Decimal(18, 2),
    amount_usd Nullable(Decimal(18, 2))
) ENGINE = MergeTree PARTITION BY toYYYYMM(placed) ORDER BY id;

CREATE TABLE rates (currency String, day Date, rate Decimal(18, 6))
ENGINE = ReplacingMergeTree ORDER BY (currency, day);

INSERT INTO orders (id, placed, currency, amount) VALUES
    (1, '2025-01-31 09:00:00', 'EUR', 100),
    (2, '2025-02-01 14:30:00', 'EUR', 250),
    (3, '2025-02-03 08:15:00', 'GBP', 80),
    (4, '2025-02-20 17:45:00', 'GBP', 40);

INSERT INTO rates VALUES ('EUR', '2025-01-31', 1.04), ('GBP', '2025-02-03', 1.24);
