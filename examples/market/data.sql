-- Sample data at any scale: --param sales=N. Every value comes from a hash of the row's number.
CREATE TEMP VIEW dice AS
SELECT n, hashint8(n) & 2147483647 AS roll, total
FROM CAST(current_setting('swath.sales') AS bigint) total, generate_series(1, total) n;

INSERT INTO templates
SELECT 'items', n, roll % 20 != 0, roll % 7 != 0, jsonb_build_object('name', 'Card ' || n) FROM dice WHERE n <= total / 100 + 1;

INSERT INTO price_pairs VALUES ('bazaar', 'USD', 21.5), ('bazaar', 'EUR', 23.25);

-- Each sale has one asset of its own, and one in ten has two more. One asset in a hundred is burned.
INSERT INTO offers SELECT 'items', n, CASE WHEN roll % 50 = 0 THEN 'declined' ELSE 'open' END FROM dice;
INSERT INTO offer_assets SELECT 'items', n, n * 3 + extra FROM dice, generate_series(0, CASE WHEN roll % 10 = 0 THEN 2 ELSE 0 END) extra;
INSERT INTO assets
SELECT 'items', asset_id, CASE WHEN roll % 100 != 1 THEN 'user' || roll % 5000 END, 'series' || roll % 12,
    1 + roll % (current_setting('swath.sales')::bigint / 100 + 1), roll % 1000,
    jsonb_build_object('rarity', (ARRAY['common', 'rare', 'epic'])[roll % 3 + 1]), '{}'
FROM offer_assets, LATERAL (SELECT hashint8(asset_id) & 2147483647 AS roll) dice;

INSERT INTO sales
SELECT 'bazaar', n, 'items', n, state, 'user' || roll % 5000, CASE WHEN state = 'sold' THEN 'user' || roll % 4999 END,
    'collection' || roll % 200, 100 + roll % 100000, CASE roll % 97 WHEN 0 THEN 'USD' WHEN 1 THEN 'EUR' ELSE 'COIN' END,
    CASE WHEN state = 'sold' THEN 100 + roll % 100000 END, at, at
FROM dice, LATERAL (
    SELECT (ARRAY['waiting', 'cancelled', 'listed', 'listed', 'listed', 'sold', 'sold', 'sold', 'sold', 'sold', 'sold'])[roll % 11 + 1] AS state,
        timestamptz '2024-01-01 00:00Z' + n * interval '5 seconds' AS at
) chosen;

ANALYZE;
