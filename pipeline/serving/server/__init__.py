"""`prectr serve`: an HTTP server that scores raw rows, and swaps models while it runs."""
