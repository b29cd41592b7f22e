constexpr int kAnswer = 42;
