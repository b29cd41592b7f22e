- uses: @download@
  with:
    name: source
    path: ${{ runner.temp }}/parts/source
