SELECT state, count(*) AS sales, min(price) AS cheapest, count(*) FILTER (WHERE names LIKE '%Golden%') AS golden
FROM sale_filters WHERE filter @> ARRAY['a:epic'] GROUP BY state ORDER BY state
