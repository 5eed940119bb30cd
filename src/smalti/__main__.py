from smalti.cli import main

main()
