-- Sample data at any scale: --param candles=N --param months=M. Every value comes from a hash of
-- the row's number, so the same parameters give the same rows. The last month is last month.
SET max_partitions_per_insert_block = 0;

CREATE TEMPORARY TABLE calendar AS
SELECT
    toDateTime(toStartOfMonth(today()) - toIntervalMonth({months:UInt32}), 'UTC') AS opening,
    toUInt32(dateDiff('minute', opening, toDateTime(toStartOfMonth(today()), 'UTC'))) AS minutes,
    -- Nothing can price XLM before this: there is no reading, and no trade against the dollar coin.
    toUInt32(minutes / 6) AS floor,
    -- Each pair trades in one minute of this many.
    toUInt32(greatest(1, minutes * 40 / {candles:UInt64})) AS step;

INSERT INTO assets
SELECT
    number + 1,
    if(number < 5, ['XLM', 'USDC', 'USDT', 'EURC', 'USDC'][number + 1], concat('TOKEN', toString(number + 1))),
    if(number < 5, ['', 'GCIRCLE', 'GTETHER', 'GCIRCLE', 'GIMPOSTOR'][number + 1], concat('G', hex(cityHash64(number)))),
    '',
    toDateTime('2020-01-01', 'UTC')
FROM numbers(2000);

INSERT INTO tracked_assets VALUES ('XLM', ''), ('USDC', 'GCIRCLE'), ('EURC', 'GCIRCLE');

-- A reading every five minutes for XLM, USDC and EURC, but for one hour in twelve.
INSERT INTO oracle_prices
SELECT
    opening + minute * 60,
    asset,
    'reflector',
    toDecimal128(round([0.3, 1, 0, 1.08][asset] * (1 + [0.2, 0.001, 0, 0.03][asset] * sin(minute / 9000)), 6), 6)
FROM calendar
ARRAY JOIN range(floor, minutes, 5) AS minute
ARRAY JOIN [1, 2, 4] AS asset
WHERE cityHash64(intDiv(minute, 60), asset) % 12 != 0;

-- Readings that must not be used: a clock that was never set, a zero, and another oracle's.
INSERT INTO oracle_prices
SELECT toDateTime(1750000 + number, 'UTC'), 1, 'reflector', 0.31 FROM numbers(3)
UNION ALL SELECT opening + floor * 60 + 30, 1, 'reflector', 0 FROM calendar
UNION ALL SELECT opening + floor * 60, 1, 'other', 99 FROM calendar;

-- Pairs 0 and 1 are XLM and USDT against USDC. The others are tokens, a tenth in exotic quotes.
INSERT INTO price_ohlcv_1m
WITH
    (SELECT (opening, minutes, floor, step) FROM calendar) AS calendar_row,
    intDiv(calendar_row.2, calendar_row.4) AS per_pair,
    intDiv(number, per_pair) AS pair,
    cityHash64(number) AS dice,
    (number % per_pair) * calendar_row.4 + dice % calendar_row.4 AS minute,
    multiIf(pair = 0, 0.3 * (1 + 0.2 * sin(minute / 9000)), pair = 1, 1, 0.01 + cityHash64(pair) % 5000 / 100)
        * (1 + (dice % 2001 - 1000) / 200000) AS price,
    -- One candle in 50 has no volume, and one in 100,000 has a vast one.
    multiIf(dice % 50 = 7, 0, dice % 100000 = 3 AND pair > 1, 2e11 / price, 1 + dice % 999983 / 100) AS traded
SELECT
    calendar_row.1 + minute * 60,
    if(pair < 2, [1, 3][pair + 1], 10 + pair),
    if(pair < 2, 2, [1, 1, 1, 1, 2, 2, 2, 3, 4, 5 + intDiv(pair, 10) % 3][pair % 10 + 1]),
    ['sdex', 'soroswap', 'aquarius'][pair % 3 + 1],
    toDecimal64(price * 0.999, 7),
    toDecimal64(price * 1.002, 7),
    toDecimal64(price * 0.998, 7),
    toDecimal64(price, 7),
    toDecimal128(traded, 4),
    toDecimal128(traded * price, 4),
    0,
    0,
    toDecimal64(price, 7),
    1 + dice % 40,
    1
FROM numbers({candles:UInt64})
WHERE pair != 0 OR minute >= calendar_row.3;

-- Some candles were written again, and their versions have not merged yet.
INSERT INTO price_ohlcv_1m
SELECT * REPLACE (high AS close, 2 AS version)
FROM price_ohlcv_1m
WHERE cityHash64(asset_id, timestamp - (SELECT opening FROM calendar)) % 1000 = 0;
