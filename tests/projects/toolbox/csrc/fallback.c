int fallback(void) { return FALLBACK; }
