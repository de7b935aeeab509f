from dschat.cli import main

main()
