int number(void) { return LIMIT + 1; }
