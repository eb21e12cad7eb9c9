CREATE TABLE templates (
    contract text, template_id bigint, transferable boolean NOT NULL, burnable boolean NOT NULL, attributes jsonb NOT NULL,
    PRIMARY KEY (contract, template_id)
);

CREATE TABLE assets (
    contract text, asset_id bigint,
    owner text, -- NULL once it is burned
    schema_name text NOT NULL, template_id bigint, mint integer,
    fixed_attributes jsonb NOT NULL, changing_attributes jsonb NOT NULL,
    PRIMARY KEY (contract, asset_id)
);
CREATE INDEX ON assets (contract, template_id);

CREATE TABLE offers (contract text, offer_id bigint, state text NOT NULL, PRIMARY KEY (contract, offer_id));

CREATE TABLE offer_assets (contract text, offer_id bigint, asset_id bigint, PRIMARY KEY (contract, offer_id, asset_id));
CREATE INDEX ON offer_assets (contract, asset_id);

CREATE TABLE price_pairs (market text, symbol text, rate numeric NOT NULL, PRIMARY KEY (market, symbol));

CREATE TABLE sales (
    market text, sale_id bigint, contract text NOT NULL, offer_id bigint, state text NOT NULL,
    seller text NOT NULL, buyer text, collection text NOT NULL,
    listing_price bigint NOT NULL, listing_symbol text NOT NULL, final_price bigint,
    created_at timestamptz NOT NULL, updated_at timestamptz NOT NULL,
    PRIMARY KEY (market, sale_id)
);
CREATE INDEX ON sales (contract, offer_id);
CREATE INDEX ON sales (market, listing_symbol);

CREATE TABLE sale_filters (
    state text, market text, sale_id bigint, price bigint, asset_count integer NOT NULL,
    asset_ids bigint[] NOT NULL, filter text[] NOT NULL, names text, first_mint integer, last_mint integer,
    created_at timestamptz NOT NULL, updated_at timestamptz NOT NULL,
    PRIMARY KEY (market, sale_id, state)
) PARTITION BY LIST (state);
CREATE TABLE sale_filters_waiting PARTITION OF sale_filters FOR VALUES IN ('waiting');
CREATE TABLE sale_filters_listed PARTITION OF sale_filters FOR VALUES IN ('listed');
CREATE TABLE sale_filters_sold PARTITION OF sale_filters FOR VALUES IN ('sold');
CREATE TABLE sale_filters_invalid PARTITION OF sale_filters FOR VALUES IN ('invalid');
CREATE INDEX ON sale_filters USING gin (asset_ids);
CREATE INDEX ON sale_filters USING gin (filter);

-- What the search table should hold. A cancelled sale has no row.
CREATE VIEW sale_filters_wanted AS
SELECT
    CASE WHEN s.state = 'listed' AND (o.state IS DISTINCT FROM 'open' OR held.any_burned) THEN 'invalid' ELSE s.state END AS state,
    s.market, s.sale_id,
    coalesce(s.final_price, round(s.listing_price * coalesce(p.rate, 1)))::bigint AS price,
    held.asset_count,
    coalesce(held.asset_ids, '{}') AS asset_ids,
    array_remove(ARRAY['c:' || s.collection, 's:' || s.seller, 'b:' || s.buyer, held.flag] || held.tokens, NULL) AS filter,
    held.names, held.first_mint, held.last_mint, s.created_at, s.updated_at
FROM sales s
LEFT JOIN offers o ON (o.contract, o.offer_id) = (s.contract, s.offer_id)
LEFT JOIN price_pairs p ON (p.market, p.symbol) = (s.market, s.listing_symbol)
LEFT JOIN LATERAL (
    SELECT count(*) AS asset_count, array_agg(a.asset_id ORDER BY a.asset_id) AS asset_ids,
        array_agg(DISTINCT 'o:' || a.owner) || array_agg(DISTINCT 't:' || a.template_id) || array_agg(DISTINCT 'h:' || a.schema_name)
            || array_agg(DISTINCT 'a:' || left(coalesce(a.changing_attributes ->> 'rarity', a.fixed_attributes ->> 'rarity'), 16)) AS tokens,
        CASE WHEN NOT bool_and(t.transferable) THEN 'f:bound' WHEN NOT bool_and(t.burnable) THEN 'f:eternal' END AS flag,
        string_agg(t.attributes ->> 'name', ', ' ORDER BY a.asset_id) AS names,
        min(a.mint) AS first_mint, max(a.mint) AS last_mint, bool_or(a.owner IS NULL) AS any_burned
    FROM offer_assets oa
    JOIN assets a ON (a.contract, a.asset_id) = (oa.contract, oa.asset_id)
    LEFT JOIN templates t ON (t.contract, t.template_id) = (a.contract, a.template_id)
    WHERE (oa.contract, oa.offer_id) = (s.contract, s.offer_id)
) held ON true
WHERE s.state != 'cancelled';
