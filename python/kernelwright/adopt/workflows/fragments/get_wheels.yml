- uses: @download@
  with:
    pattern: wheels-*
    merge-multiple: true
    path: ${{ runner.temp }}/parts/wheels
