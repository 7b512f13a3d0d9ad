unit_tests += {
  'kernels': files('attention_cases.c', 'harness.c', 'product_cases.c', 'row_cases.c'),
}
