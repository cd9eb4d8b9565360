data.validation: 0.1
data.test: 0.1
data.test_days: 0.0
data.idle_minutes: 30.0
data.min_item_count: 5
data.event_types: ''
