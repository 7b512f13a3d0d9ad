unit_tests += {
  'batching': backend_harness + files('batching_test.c'),
  'kernels': files('attention_cases.c', 'harness.c', 'product_cases.c', 'row_cases.c'),
}
