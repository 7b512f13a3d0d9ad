unit_tests += {'placement': files('placement_test.c', '../backend/fixture.c')}
unit_tests += {'automatic': files('automatic_test.c', '../backend/fixture.c')}
