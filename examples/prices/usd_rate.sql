SELECT asset_code, issuer_address, contract_address, timestamp, price_usd AS usd_rate, 'oracle' AS method
FROM oracle_prices FINAL
JOIN assets FINAL USING asset_id
WHERE oracle_name = 'reflector' AND (asset_code, issuer_address) IN tracked_assets
