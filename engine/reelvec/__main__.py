from reelvec.cli import main

main()
