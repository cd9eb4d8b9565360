from gpan.cli import main

main()
