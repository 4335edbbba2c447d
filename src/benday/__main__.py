from benday.cli import main

main()
