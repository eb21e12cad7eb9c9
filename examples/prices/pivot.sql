-- XLM and USDT in dollars: their volume-weighted close against USDC, times USDC's own rate then,
-- which is measured if a reading is at most five minutes old, and 1 otherwise.
SELECT
    quote_asset_id,
    timestamp,
    toDecimal128(in_usdc * if(timestamp - measured_at <= 300, usd_rate, 1), 14) AS rate
FROM (
    SELECT
        asset_id AS quote_asset_id,
        timestamp,
        'USDC' AS asset_code,
        sum(toDecimal256(close, 14) * volume_base) / sum(volume_base) AS in_usdc
    FROM price_ohlcv_1m AS candles FINAL
    WHERE volume_base > 0
        AND asset_id IN (
            SELECT asset_id FROM assets FINAL
            WHERE (asset_code, issuer_address) IN (('XLM', ''), ('USDT', 'GTETHER')))
        AND candles.quote_asset_id IN (
            SELECT asset_id FROM assets FINAL WHERE asset_code = 'USDC' AND issuer_address = 'GCIRCLE')
    GROUP BY asset_id, timestamp
) AS trades
ASOF LEFT JOIN (
    SELECT toString(asset_code) AS asset_code, timestamp AS measured_at, usd_rate
    FROM usd_rate FINAL
    WHERE asset_code = 'USDC' AND issuer_address = 'GCIRCLE' AND method = 'oracle'
) AS readings ON trades.asset_code = readings.asset_code AND timestamp >= measured_at
