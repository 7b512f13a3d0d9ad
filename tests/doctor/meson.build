unit_tests += {'doctor': files('doctor_test.c', '../../src/cli/doctor_advice.c')}
