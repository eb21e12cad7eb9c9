-- A candle arrives eight months late.
INSERT INTO price_ohlcv_1m
SELECT * REPLACE (9999 AS asset_id, 0 AS close_usd, 0 AS volume_quote_usd)
FROM price_ohlcv_1m FINAL
WHERE quote_asset_id = 2 AND volume_quote > 0 AND toDate(timestamp) = toStartOfMonth(today()) - INTERVAL 8 MONTH + 14
ORDER BY timestamp, close
LIMIT 1;

-- The oracle corrects an hour of XLM readings in that month, and backdates one that it had missed.
INSERT INTO oracle_prices
WITH toDateTime(toStartOfMonth(today()) - INTERVAL 8 MONTH + 16, 'UTC') AS day
SELECT day + number * 300, 1, 'reflector', 0.25 FROM numbers(12)
UNION ALL SELECT day + 7260, 1, 'reflector', 0.26
