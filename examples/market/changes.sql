UPDATE sales SET state = 'sold', buyer = 'user7', final_price = listing_price WHERE state = 'listed' AND sale_id <= 100;
UPDATE sales SET state = 'cancelled' WHERE state = 'waiting' AND sale_id <= 100;
UPDATE assets SET owner = NULL WHERE asset_id BETWEEN 600 AND 700;
UPDATE templates SET attributes = '{"name": "Golden Card"}' WHERE template_id = 1;
UPDATE price_pairs SET rate = rate * 1.1 WHERE symbol = 'USD';
