# Other tests of back ends build graphs and drive runners with these too.
backend_harness = files('driver.c', 'fixture.c', 'trial.c')

unit_tests += {
  'ops': backend_harness + files(
    'cases_attention.c',
    'cases_elementwise.c',
    'cases_experts.c',
    'cases_matrix.c',
    'cases_recurrent.c',
    'ops_test.c',
  ),
}
