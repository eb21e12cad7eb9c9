SELECT concat(asset_code, ' ', left(issuer_address, 9)) AS quote, count() AS candles, countIf(close_usd > 0) AS priced,
    round(sum(volume_quote_usd)) AS volume_usd
FROM price_ohlcv_1m AS candles FINAL
JOIN assets FINAL ON assets.asset_id = candles.quote_asset_id
WHERE volume_quote > 0
GROUP BY quote
ORDER BY candles DESC, quote
LIMIT 6
