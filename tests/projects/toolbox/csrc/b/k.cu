extern "C" int from_b() { return 2; }
