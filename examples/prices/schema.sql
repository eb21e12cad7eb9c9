CREATE TABLE assets (
    asset_id UInt32,
    asset_code String,
    issuer_address String,
    contract_address String,
    updated_at DateTime('UTC')
) ENGINE = ReplacingMergeTree(updated_at) ORDER BY (asset_code, issuer_address, contract_address);

-- The assets whose readings are kept.
CREATE TABLE tracked_assets (asset_code String, issuer_address String) ENGINE = MergeTree ORDER BY asset_code;

CREATE TABLE oracle_prices (
    timestamp DateTime('UTC'),
    asset_id UInt32,
    oracle_name LowCardinality(String),
    price_usd Decimal(38, 14)
) ENGINE = ReplacingMergeTree PARTITION BY toYYYYMM(timestamp) ORDER BY (asset_id, oracle_name, timestamp);

CREATE TABLE usd_rate (
    asset_code LowCardinality(String),
    issuer_address LowCardinality(String),
    contract_address LowCardinality(String),
    timestamp DateTime('UTC'),
    usd_rate Decimal(38, 14),
    method LowCardinality(String),
    version UInt64
) ENGINE = ReplacingMergeTree(version) PARTITION BY toYYYYMM(timestamp)
ORDER BY (asset_code, issuer_address, contract_address, timestamp, method);

CREATE TABLE price_ohlcv_1m (
    timestamp DateTime('UTC'),
    asset_id UInt32,
    quote_asset_id UInt32,
    source LowCardinality(String),
    open Decimal(38, 14),
    high Decimal(38, 14),
    low Decimal(38, 14),
    close Decimal(38, 14),
    volume_base Decimal(38, 14),
    volume_quote Decimal(38, 14),
    volume_quote_usd Decimal(38, 14),
    close_usd Decimal(38, 14),
    vwap Decimal(38, 14),
    trade_count UInt32,
    version UInt64
) ENGINE = ReplacingMergeTree(version) PARTITION BY toYYYYMM(timestamp)
ORDER BY (asset_id, quote_asset_id, source, timestamp);

CREATE TABLE price_ohlcv_15m AS price_ohlcv_1m;
CREATE TABLE price_ohlcv_1h AS price_ohlcv_1m;
CREATE TABLE price_ohlcv_4h AS price_ohlcv_1m;
CREATE TABLE price_ohlcv_1d AS price_ohlcv_1m;
CREATE TABLE price_ohlcv_1w AS price_ohlcv_1m;
CREATE TABLE price_ohlcv_1M AS price_ohlcv_1m;
