unit_tests += {'placement': files('placement_test.c', '../backend/fixture.c')}
