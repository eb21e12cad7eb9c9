SELECT multiIf(visib < 1, 'under 1', visib < 5, '1 to 5', visib IS NULL, 'unknown', '5 or more') AS miles_visible,
    count() AS flights, round(avg(dep_delay), 1) AS minutes_late
FROM flights
GROUP BY miles_visible
ORDER BY minutes_late DESC
