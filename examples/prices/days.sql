SELECT toStartOfDay(c.timestamp) AS timestamp, asset_id, quote_asset_id, source,
    argMin(c.open, c.timestamp) AS open, max(c.high) AS high, min(c.low) AS low, argMax(c.close, c.timestamp) AS close,
    sum(c.volume_base) AS volume_base, sum(c.volume_quote) AS volume_quote, sum(c.volume_quote_usd) AS volume_quote_usd,
    ifNull(toDecimal256(close, 14) * argMaxIf(c.close_usd, c.timestamp, c.close_usd > 0)
        / nullIf(argMaxIf(c.close, c.timestamp, c.close_usd > 0), 0), 0) AS close_usd,
    ifNull(toDecimal256(volume_quote, 14) / nullIf(volume_base, 0), 0) AS vwap,
    sum(c.trade_count) AS trade_count, max(c.version) AS version
FROM price_ohlcv_4h AS c FINAL
GROUP BY asset_id, quote_asset_id, source, timestamp
