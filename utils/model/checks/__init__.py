"""Start-up checks, which compare each fast path with its plain twin."""
